"""The benchmark: its cases, its peers and its timing. `tritongemm tune` times with it too."""
