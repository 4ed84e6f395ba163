# @package hooks.trouble
_target_: mine.Trouble
