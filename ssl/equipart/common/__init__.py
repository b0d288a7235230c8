"""What every part needs: files, settings, the console, precision, seeding and signals."""
