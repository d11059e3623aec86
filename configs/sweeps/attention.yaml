# For reformer_8k.gin: three patterns for its second layer, with steps that take the same time.
together:
  ReformerLM.attention:
    - ['@LocalAttention()', '@LSHAttention()']
    - ['@LocalAttention()', '@LocalAttention()']
    - ['@LocalAttention()', '@DotProductAttention()']
  ReformerLM.rotary: [[true, false], true, [true, false]]
  STEPS: [3000, 3000, 880]
metric: bits_per_byte
