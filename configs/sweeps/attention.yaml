# For reformer_8k.gin: three patterns for its second layer, with steps that take the same time.
# Only LSH has next_values here, and most of its lead may be theirs. For a comparison in which all
# three have them, see docs/attention.md.
together:
  ReformerLM.attention:
    - ['@LocalAttention()', '@LSHAttention()']
    - ['@LocalAttention()', '@LocalAttention()']
    - ['@LocalAttention()', '@DotProductAttention()']
  ReformerLM.rotary: [[true, false], true, [true, false]]
  STEPS: [3000, 3000, 880]
metric: bits_per_byte
