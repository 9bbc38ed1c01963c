"""Reports on recorded runs, and on the studies that train networks."""
