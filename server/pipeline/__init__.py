"""`nybble.pipeline`: the Python API, under LMDeploy's names. It is one more translator."""
