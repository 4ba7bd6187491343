"""Image models through stable-diffusion.cpp."""
