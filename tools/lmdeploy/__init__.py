"""LMDeploy's spellings, translated into our own command line. See docs/switching.md."""
