"""The memory plan: what each rank will hold, settled before anything is loaded."""
