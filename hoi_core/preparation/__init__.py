"""From recordings to a training set: the stages that `hoi prepare` runs, free of Ray."""
