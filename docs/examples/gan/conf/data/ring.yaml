_target_: gan.ring
radius: 2.0
