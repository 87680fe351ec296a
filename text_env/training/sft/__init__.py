"""The warm start, which is supervised fine-tuning (SFT), and its sources of demonstrations."""
