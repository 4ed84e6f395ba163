_target_: mine.data
