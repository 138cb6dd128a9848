"""Several labels, funnels, late labels and positions: from a log's rows to each label's weights."""
