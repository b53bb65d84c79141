"""What an engine makes of rounded values: small weights, and products in 8 bits."""
