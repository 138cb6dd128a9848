"""A model's members, and what is fitted on their validation logits: blend and calibration."""
