# exp(-d^2 / 2)
_target_: ksse.GaussianAffinity
width: 1.0
clip: null
