"""Many plans at once: a spec's points, planned in chunks on threads or on Ray, and the table of their figures."""
