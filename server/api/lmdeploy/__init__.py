"""LMDeploy's own routes."""
