"""`--target taichi`: where Taichi 1.7 would refuse a program, or give it another gradient."""
