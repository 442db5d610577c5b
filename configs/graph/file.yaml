# A shift matrix in the QC text format.
path: ???
thawed_per_class: null
