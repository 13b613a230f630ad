"""What a check knows of a tape, and the means to run it again: in f64, or with its kernels instrumented."""
