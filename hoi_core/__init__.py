"""The iDiT-HOI method, free of Ray, MLflow and the command line."""
