"""What is stored: writing it safely, and opening it in any later release."""
