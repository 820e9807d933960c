# Prompts with no responses. Every other layout starts from these columns.
name: prompts
columns:
  prompt: {first_of: [prompt, question, instruction, conversations, input]}
  input: input
  system: {first_of: [system, system_prompt]}
  history: history
  tools: tools
  chat_template_kwargs: chat_template_kwargs
  image: image
  images: images
  category: category
