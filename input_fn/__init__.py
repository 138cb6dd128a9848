"""Files to Arrow blocks, blocks to TFRecords, and TFRecords to `tf.data`."""
