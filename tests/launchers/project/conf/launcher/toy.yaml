_target_: toy.Background
hold: gates/hold
