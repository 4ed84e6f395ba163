"""What Onward asks of torch and of a device."""
