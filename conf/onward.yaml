# The primary config. Every setting and its default come from the schema: see `onward train --cfg job`.
defaults:
  - onward_settings
  - _self_
  - model: gpt
  - data: text
  - task: next_token
  - optimizer: adamw
  - scheduler: cosine
  - launcher: local
  - hooks: []
  - experiment: null
