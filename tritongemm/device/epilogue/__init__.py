"""The one epilogue: its steps, activations, casts and stores."""
