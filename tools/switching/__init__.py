"""Command lines that were written for LMDeploy or vLLM, as ours."""
