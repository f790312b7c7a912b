// What the tests want to know of a page once it is laid out.
page => {
  const all = (selector, root = page) => [...root.querySelectorAll(selector)];
  const style = element => page.defaultView.getComputedStyle(element);
  const edges = element => {
    const box = element.getBoundingClientRect();
    return [box.left, box.top, box.right, box.bottom];
  };
  const behind = element => {
    const colour = style(element).backgroundColor;
    return colour.startsWith("rgba") ? behind(element.parentElement) : colour;
  };
  const hasText = element => [...element.childNodes].some(node => node.nodeType == Node.TEXT_NODE && node.data.trim());
  const visibleFrames = () => all(".frames li").filter(frame => frame.checkVisibility()).length;

  const found = {
    title: page.title,
    text: page.body.textContent,
    tags: [...new Set(all("*").map(element => element.localName))],
    width: page.documentElement.scrollWidth,
    height: page.body.scrollHeight,
    paper: style(page.body).backgroundColor,
    colours: [...new Set(all("body *:not(svg *)").filter(hasText).map(one => `${style(one).color} on ${behind(one)}`))],
    boxes: all(".graph g").map(box => ({
      state: box.getAttribute("class"), rect: edges(box.firstElementChild), lines: all("text", box).map(edges),
    })),
    arrows: all(".graph .arrow").length,
    numbered: all(".numbered figure").map(tile => [
      tile.firstElementChild.textContent, all("i.culprit", tile).map(cell => cell.textContent),
    ]),
    overview: all(".overview i").map(cell => cell.className),
    marks: all(".legend i").map(style).map(mark => [
      mark.backgroundColor, mark.backgroundImage != "none", mark.borderStyle, mark.borderRadius,
    ]),
    framesAtFirst: visibleFrames(),
  };
  all(".stacks details:not([open]) > summary").forEach(summary => summary.click());
  return {...found, framesUnfolded: visibleFrames()};
}
