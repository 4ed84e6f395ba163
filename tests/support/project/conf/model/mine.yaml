_target_: mine.Net
width: 8
