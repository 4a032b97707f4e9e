"""From hidden states to accepted tokens: proposals, commit rules, and the records that mixins work on."""
