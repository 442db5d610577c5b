# null fits a setting to the data.
size: null
column_weight: null
thawed_per_class: null
family: # called as family(size=, column_weight=, seed=)
  _target_: ksse.qc_graph
  _partial_: true
