_target_: mine.task
