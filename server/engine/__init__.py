"""The step loop in its own process: scheduler, pages, and the runner that feeds the device."""
