"""The commands that only LMDeploy has."""
