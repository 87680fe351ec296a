"""Reading a chat template, and the native call formats that models were trained on."""
