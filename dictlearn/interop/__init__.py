"""Import and export of other libraries' formats, and upload to the Hugging Face Hub."""
