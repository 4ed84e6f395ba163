# This machine. `onward train --cfg job` shows the other launcher keys.
kind: local
