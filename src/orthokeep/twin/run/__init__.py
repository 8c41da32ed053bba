"""`twin run`: a twin at work on the simulator or on recorded readings, with its report."""
