"""The bridge to a transformers model: stream, window, recall and calibration."""
