# The miniature's edits: grey + (colour - grey) * saturation, then times gain, plus offset.
- style: in black and white
  instructions: [make it black and white, remove the colour, turn it into a greyscale picture]
  saturation: 0
- style: in sepia
  instructions: [make it sepia, turn it into an old photograph, give it a vintage look]
  saturation: 0
  gain: [0.95, 0.8, 0.55]
  offset: [45, 25, 10]
- style: at night
  instructions: [make it night, turn day into night, light it by the moon]
  saturation: 0.5
  gain: [0.35, 0.42, 0.6]
  offset: [0, 0, 25]
- style: at sunset
  instructions: [make it sunset, add warm evening light, have the sun go down]
  gain: [1.1, 0.75, 0.5]
  offset: [55, 10, 0]
- style: in fog
  instructions: [add fog, make it misty, cover it in haze]
  gain: [0.5, 0.5, 0.5]
  offset: [112, 114, 118]
- style: under water
  instructions: [put it under water, sink it in the sea, make it an ocean scene]
  gain: [0.45, 0.85, 0.9]
  offset: [0, 35, 60]
- style: in green
  instructions: [make it green, turn it into spring, cover it in moss]
  saturation: 0.6
  gain: [0.7, 0.95, 0.5]
  offset: [5, 40, 0]
- style: in purple light
  instructions: [make it purple, add neon light, give it a violet glow]
  gain: [0.9, 0.55, 0.95]
  offset: [40, 0, 60]
