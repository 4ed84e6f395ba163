_target_: gan.GAN
noise: 2
width: 64
