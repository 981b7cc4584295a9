"""All inline assembly, with one small wrapper for each PTX instruction."""
