"""bitsandbytes' 4-bit layers. Only `layers` may be imported without bitsandbytes."""
