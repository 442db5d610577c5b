# The paper's Algorithm 5: change the graph's shifts before the solve.
_target_: ksse.analysis.Surgery
proposals: 2000
longest_cycle: 4
channels: 8
