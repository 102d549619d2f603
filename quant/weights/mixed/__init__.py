"""Mixed precision: what each matrix costs in KL at each precision, and the best choices within a budget."""
