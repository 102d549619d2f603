"""`nybble replicas`: several servers behind one endpoint, as a Ray Serve application."""
