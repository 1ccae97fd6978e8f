"""`evenhand study`."""
