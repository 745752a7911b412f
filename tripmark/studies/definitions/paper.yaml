[watermarks, losses, poison-rate, triggers]
