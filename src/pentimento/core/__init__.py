"""What every folder needs: errors and notices, versioned results, intervals, compiled kernels and sweeps."""
