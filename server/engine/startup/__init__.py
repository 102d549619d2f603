"""From options to a runner: the memory plan, loading, and the self-check."""
