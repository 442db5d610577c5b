# 1 / (1 + d)
_target_: ksse.PaperAffinity
width: 1.0
clip: null
