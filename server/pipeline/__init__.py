"""`nybble.pipeline`: the server without its HTTP, under LMDeploy's names. See docs/python.md."""
